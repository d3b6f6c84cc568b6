"""The rules of `check`. Each subclass of `Rule` in a module of this folder is one."""
