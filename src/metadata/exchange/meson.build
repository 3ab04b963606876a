exchange_sources = files()
