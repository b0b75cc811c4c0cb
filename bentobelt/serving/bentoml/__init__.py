"""All that depends on how BentoML, uvicorn or asyncio work inside.

`tests/serving/bentoml/test_assumptions.py` checks each thing that is assumed, and `pyproject.toml` bounds the versions.
"""
