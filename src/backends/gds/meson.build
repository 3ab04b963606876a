gds_sources = files('backend.c', 'cufile.c', 'transfer.c')
