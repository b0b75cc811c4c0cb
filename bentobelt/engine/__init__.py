"""The step loop: schedule, run the model, sample, emit. It needs no BentoML, pydantic or llguidance."""
