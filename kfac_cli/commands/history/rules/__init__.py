"""The rules of `history`, one to a module. They run by `order`, a cause before its effects."""
