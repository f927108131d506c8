VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: lint types

# mypy and import-linter cannot follow the folder mapping of pyproject.toml, so they get links.
.lint: FORCE
	@mkdir -p .lint/oodlake && find .lint -xtype l -delete
	@ln -sfn $(abspath $(wildcard engine/*) metrics data_manifests extract train) .lint/oodlake/

types: .lint
	cd .lint && $(abspath $(BIN))/mypy --config-file ../pyproject.toml -p oodlake

FORCE:
