storage_sources = files('batch.c', 'claim.c', 'deadline.c', 'engine.c', 'errand.c', 'name.c', 'staging.c')
