"""The rules of `history`. Each subclass of `Rule` in a module of this folder is one."""
