"""The rules of `check`, one to a module. A cause has a lower `order` than its effects."""
