"""The built-in training step, for one network or a pack, on any device.

`builder` groups the members of a pack into learners. `feed` gathers a block of batches, `learner`
trains one network or one `stack` on it, and `step` joins them in one function, which `capture`
replays as a CUDA graph. `module` runs that function inside Lightning's loop.
"""
