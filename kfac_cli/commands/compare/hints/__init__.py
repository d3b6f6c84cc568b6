"""The hints of `compare`. Each subclass of `Hint` in a module of this folder is one."""
