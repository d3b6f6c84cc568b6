"""HDF5, and MATLAB v7.3 which is built on it."""
