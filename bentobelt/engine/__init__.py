"""The step: plan, execute, commit. It needs no BentoML, pydantic or llguidance."""
