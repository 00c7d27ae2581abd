"""The laws of marks as tables, and the functions of the mark in which R is expanded."""
