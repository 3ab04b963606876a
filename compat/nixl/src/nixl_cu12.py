"""Stands in for NIXL: importing it gives kvferry.nixl."""

from kvferry.nixl._alias import alias

alias(__name__)
