# Your own CSV, TSV, Parquet or Excel file: set data.path and data.target
kind: table
batch_size: 32
