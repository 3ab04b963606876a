storage_sources = files('batch.c', 'engine.c', 'file.c', 'io_request.c', 'staging.c', 'work_item.c')
