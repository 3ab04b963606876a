# The PTX is committed, so that building needs no CUDA compiler. It becomes a list of characters
# because ISO C limits the length of a string.
kernel_sources = custom_target(
  'kernel_ptx',
  input: 'kernel.ptx',
  output: 'kernel_ptx.c',
  command: [find_program('kernel_embed.sh'), '@INPUT@'],
  capture: true,
)
