"""From a program to the steps that an engine runs: simplify, decompose, fuse, plan memory."""
