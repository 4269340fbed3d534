# Your own files in CNTK text format: set data.path
kind: ctf
