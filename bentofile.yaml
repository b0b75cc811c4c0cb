service: "service:Service"
name: bentobelt
description: "Models served by bentobelt"
# Only what is listed goes in, so never a .env, a venv or tests. bentobelt is on no index, so it goes in as source.
include:
  - "/service.py"
  - "/bentobelt.yaml"
  - "/*.jinja"
  - "/runners/"
  - "/bentobelt/"
  - "/adaptive_batching/"
  - "/models/"
exclude:
  - "__pycache__/"
  - ".env"
python:
  # Locking would pick the newest CUDA build of torch, whatever the image is for.
  lock_packages: false
  # For a CPU image, which is several GB smaller:
  # extra_index_url: ["https://download.pytorch.org/whl/cpu"]
  packages:
    - "av>=18.1,<19" # for speech
    - "gguf>=0.19"
    - "greenlet>=3"
    - "httptools>=0.6"
    - "llguidance>=1.9,<2"
    - "numba>=0.68"
    - "onnxruntime>=1.20" # for speech
    - "pillow>=10.1"
    - "pydantic>=2.10,<3"
    - "pydantic-settings>=2.7,<3"
    - "regex>=2024.4"
    - "sentencepiece>=0.2"
    - "silero-vad>=6.3,<7" # for speech
    - "torch==2.13.0"
    - "transformers>=5.18,<6"
    - "uvicorn>=0.30,<0.59"
    - "uvloop>=0.21"
docker:
  python_version: "3.11"
