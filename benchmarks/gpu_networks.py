"""The networks of `gpu_latency`, with random weights. Each function returns a module and its inputs."""

import torch
import transformers
from torch import nn


class _Outputs(nn.Module):
    """A Hugging Face model that returns only the named outputs."""

    def __init__(self, model, *names, **settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs):
        outputs = self.model(*inputs, **self.settings)
        return tuple(outputs[name] for name in self.names)


class _CachedBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm, self.qkv = heads, nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, position, keys, values):
        query, key, value = self.qkv(self.norm(x)).reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        keys, values = keys.clone(), values.clone()
        keys[:, :, position], values[:, :, position] = key, value  # exported as ScatterND
        scores = query @ keys.transpose(2, 3) * query.shape[3] ** -0.5
        scores = scores.masked_fill(torch.arange(keys.shape[2]) > position[:, None], float("-inf"))
        x = x + self.out((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))
        return x + self.mlp(x), keys, values


class _GptStep(nn.Module):
    def __init__(self, layers, width, heads, capacity, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(capacity, width)
        self.blocks = nn.ModuleList(_CachedBlock(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens, position, keys, values):
        x, caches = self.tokens(tokens) + self.positions(position), []
        for layer, block in enumerate(self.blocks):
            x, *cache = block(x, position, keys[layer], values[layer])
            caches.append(cache)
        return self.head(x), *map(torch.stack, zip(*caches, strict=True))


def gpt(tiny):
    layers, width, heads, capacity = (2, 32, 2, 16) if tiny else (24, 512, 8, 1024)
    caches = (torch.randn(layers, 1, heads, capacity, width // heads) for _ in range(2))
    return _GptStep(layers, width, heads, capacity, 1000), (torch.tensor([[7]]), torch.tensor([5]), *caches)


def bert(tiny):
    small = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 100}
    model = transformers.BertModel(transformers.BertConfig(**small if tiny else {}))
    tokens = torch.randint(100, (2, 8 if tiny else 128))
    mask = torch.ones_like(tokens)
    mask[1, -2:] = 0
    return _Outputs(model, "last_hidden_state"), (tokens, mask)


def resnet(tiny):
    small = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**small if tiny else {}))
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.bias, std=0.1)  # as after training: the exporter drops a bias of zeros
    return _Outputs(model, "logits"), (_images(8, 32 if tiny else 224),)


def rt_detr(tiny):
    backbone = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 64], "depths": [1] * 4, "out_indices": [2, 3, 4]}
    small = {
        "backbone_config": transformers.RTDetrResNetConfig(**backbone),
        "encoder_in_channels": [16, 32, 64],
        "decoder_in_channels": [32] * 3,
        **dict.fromkeys(["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
        "decoder_layers": 1,
        "num_queries": 10,
    }
    model = transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(**small if tiny else {}))
    return _Outputs(model, "logits", "pred_boxes"), (_images(1, 64 if tiny else 640),)


def mask2former(tiny):
    backbone = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2, "out_indices": [1, 2, 3, 4]}
    small = {
        "backbone_config": transformers.SwinConfig(**backbone),
        **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32),
        "encoder_layers": 1,
        "decoder_layers": 2,
        "num_queries": 4,
    }
    model = transformers.Mask2FormerForUniversalSegmentation(transformers.Mask2FormerConfig(**small if tiny else {}))
    return _Outputs(model, "class_queries_logits", "masks_queries_logits"), (_images(1, 64 if tiny else 512),)


def llama(tiny):
    layers, width, heads, tokens = (1, 32, 2, 8) if tiny else (8, 1024, 16, 2048)
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
    )
    model = transformers.LlamaForCausalLM(config).half()
    return _Outputs(model, "logits", use_cache=False), (torch.randint(1000, (2, tokens)),)


def _images(batch, side):
    return torch.rand(batch, 3, side, side)
