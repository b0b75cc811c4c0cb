"""DETR and its kin name a ResNet of timm's, which needs torchvision. transformers has the same under other names."""

from typing import Any

LAYERS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}


def without_timm(config: Any) -> dict[str, Any]:
    """Arguments for `from_pretrained`. There are none for a model with any other backbone, or a dilated one."""
    import transformers

    backbone = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone" or backbone is None:
        return {}
    if backbone.backbone not in LAYERS or backbone.output_stride not in (None, 32):
        return {}
    kind, depths = LAYERS[backbone.backbone]
    config.backbone_config = transformers.AutoConfig.for_model(
        "resnet",
        num_channels=backbone.num_channels,
        layer_type=kind,
        depths=depths,
        hidden_sizes=WIDTHS[kind],
        out_indices=list(backbone.out_indices),
    )
    return {"config": config, "key_mapping": _names()}


def _names() -> dict[str, str]:
    """From patterns of timm's names to transformers'."""
    stem = {"conv1": "convolution", "bn1": "normalization"}
    names = {rf"\.model\.{old}\.": f".model.embedder.embedder.{new}." for old, new in stem.items()}
    parts = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for index in range(3):
        parts[f"conv{index + 1}"] = f"layer.{index}.convolution"
        parts[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(4):
        for old, new in parts.items():
            names[rf"\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".encoder.stages.{stage}.layers.\1.{new}."
    return names
