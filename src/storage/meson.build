storage_sources = files('batch.c', 'engine.c', 'file.c', 'inline.c', 'io_request.c', 'staging.c', 'work_item.c')
