"""Tiny detectors of transformers that pick their queries by a top-k, with random weights."""

import torch
from torch import nn

FAMILIES = ("RTDetr", "RTDetrV2", "DFine")


def modern_detr(hf, family, **changes):
    if family == "DFine":
        stages = {f"stage_{name}_channels": [16] * 4 for name in ("in", "mid", "out")}
        stages |= {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4, "hidden_sizes": [16] * 4}
        backbone = hf.HGNetV2Config(stem_channels=[3, 8, 16], use_learnable_affine_block=True, **stages)
        levels = {"num_feature_levels": 2, "feat_strides": [16, 32], "encode_proj_layers": [1]}  # as its nano has
        changes = {"depth_mult": 0.34, "max_num_bins": 8} | levels | changes
    else:
        backbone = hf.RTDetrResNetConfig(embedding_size=16, hidden_sizes=[16] * 4, depths=[1] * 4, layer_type="basic")
    backbone.out_indices = [3, 4] if family == "DFine" else [2, 3, 4]
    sizes = dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"), 16)
    sizes |= dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "decoder_layers"), 2)
    sizes |= dict.fromkeys(("encoder_in_channels", "decoder_in_channels"), (16,) * len(backbone.out_indices))
    settings = sizes | {"num_queries": 20, "num_labels": 3} | changes
    model = getattr(hf, f"{family}ForObjectDetection")(
        getattr(hf, f"{family}Config")(backbone_config=backbone, **settings)
    )
    torch.manual_seed(0)
    for name, module in model.named_modules():  # the library's own start gives every candidate nearly the same answer
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            module.weight.data *= 0.3 if "bbox" in name else 1
        elif isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
            module.reset_parameters()
    return model.eval()
