"""Stands in for NIXL: importing it gives kvferry.nixl."""

try:
    from kvferry.nixl._alias import alias
except ModuleNotFoundError as error:
    error.add_note("Install kvferry from its wheel, checkout or git URL, never by its bare name.")
    raise

alias(__name__)
