"""The real models that tests use."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLAN = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"
TAGGER = "dslim/bert-base-NER"
DETECTOR = "facebook/detr-resnet-50"
EXTRA_MODELS = EMBEDDER, RERANKER, CLASSIFIER, FLAN
