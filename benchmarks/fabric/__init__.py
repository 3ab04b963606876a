"""Measures transfers across a leaf-spine network of namespaces; see docs/development.md."""
