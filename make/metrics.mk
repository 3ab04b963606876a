# The test of the dashboard's queries starts a real Prometheus.
python-test-setup: build/prometheus/.installed

build/prometheus/.installed: scripts/conda-install.sh
	scripts/conda-install.sh $(@D) prometheus
	@touch $@
