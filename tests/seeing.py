"""Tiny random models that see, saved as their makers save them, and their plain passes."""

import copy

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.models import CONFIGS, tiny_tokenizer

_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIGLIP = _LAYERS | {"num_attention_heads": 2, "image_size": 16, "patch_size": 2}
_QWENS = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 2}
_QWENS |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_OF_QWENS = "Qwen2VL", {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 900}}
_QWENS_PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWENS_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWENS_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_GEMMAS_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}


def _turning(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"rope_parameters": rope | more}


# The text model, the encoder, further settings, the image processor, the template's place for an
# image, and the special tokens.
FAMILIES = {
    "idefics3": (
        CONFIGS["llama"],
        _SIGLIP,
        {"scale_factor": 2},
        ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "<image>",
        {"image_token": "<image>", "fake": "<fake_token_around_image>"},
    ),
    "qwen3_vl": (
        CONFIGS["qwen3"] | {"head_dim": 16, "num_hidden_layers": 3} | _turning([4, 2, 2]),
        _QWENS | {"deepstack_visual_indexes": [0, 1]},
        {},
        _OF_QWENS,
        _QWENS_PLACE,
        _QWENS_TOKENS,
    ),
    "qwen3_5": (
        CONFIGS["qwen3_5_text"] | _turning([2, 1, 1], partial_rotary_factor=0.5),
        _QWENS,
        {},
        _OF_QWENS,
        _QWENS_PLACE,
        _QWENS_TOKENS,
    ),
    "qwen2_vl": (  # which our decoder does not run
        CONFIGS["qwen2"] | _turning([2, 1, 1]),
        {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        {},
        _OF_QWENS,
        _QWENS_PLACE,
        _QWENS_TOKENS,
    ),
    "gemma3": (
        CONFIGS["gemma3_text"] | {"sliding_window": 6},
        _SIGLIP,
        {"mm_tokens_per_image": 16},
        ("Gemma3", {"size": {"height": 16, "width": 16}}),
        "<boi>",
        _GEMMAS_TOKENS,
    ),
    "gemma4": (
        CONFIGS["gemma4_text"] | {"use_bidirectional_attention": "vision"},
        _LAYERS
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
        | {"patch_size": 2, "pooling_kernel_size": 2},
        {"audio_config": None},
        ("Gemma4", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        "<soft>",
        _GEMMAS_TOKENS | {"audio_token": "<sound>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
    ),
    "mistral3": (
        CONFIGS["mistral"] | {"sliding_window": None},
        _LAYERS
        | {"model_type": "pixtral", "num_attention_heads": 2, "head_dim": 16}
        | {"image_size": 32, "patch_size": 2},
        {"spatial_merge_size": 2},
        ("Pixtral", {"size": {"longest_edge": 24}, "patch_size": 2}),
        "[IMG]",
        {"image_token": "[IMG]", "a_break": "[IMG_BREAK]", "an_end": "[IMG_END]"},
    ),
}
_CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else 'PLACE' }}"
    "{% endfor %}{% endif %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def picture(seed, size=(24, 16)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


class Seeing:
    def __init__(self, name, folder):
        text, vision, more, (kind, settings), self.place, tokens = FAMILIES[name]
        self.name, self.folder = name, str(folder)
        plain = copy.deepcopy(tiny_tokenizer())
        self.tokenizer = tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=plain.backend_tokenizer,
            bos_token="<s>",
            eos_token="</s>",
            pad_token="<pad>",
            chat_template=_CHAT.replace("PLACE", self.place),
            extra_special_tokens={
                x if x.endswith("token") else f"{x}_token": y for x, y in tokens.items()
            },
        )
        ids = {
            f"{x}_id": tokenizer.convert_tokens_to_ids(y)
            for x, y in tokens.items()
            if "_token" in x
        }
        sizes = {"vocab_size": 448, "max_position_embeddings": 2048}
        text = text | sizes | ({"vocab_size_per_layer_input": 448} if name == "gemma4" else {})
        if name not in ("idefics3", "mistral3"):
            del text["model_type"]
        config = AutoConfig.for_model(name, text_config=text, vision_config=dict(vision), **more)
        for setting, value in ids.items():
            setattr(config, setting, value)

        torch.manual_seed(0)
        self.model = AutoModelForImageTextToText.from_config(config).eval()
        with torch.no_grad():  # Some projections start at 0, and all would be too faint to show.
            for weight in self.model.parameters():
                weight.add_(0.1 * torch.randn_like(weight))
        self.of_images = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
        for part in self.model, tokenizer, self.of_images:
            part.save_pretrained(folder)
        if name == "qwen3_5":  # transformers gives it a tokenizer with its own rule for splitting.
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if name in ("idefics3", "gemma3"):
            count = {"image_seq_len" if name == "idefics3" else "image_seq_length": 16}
            own = getattr(transformers, f"{kind}Processor")
            self.processor = own(
                self.of_images, tokenizer, chat_template=tokenizer.chat_template, **count
            )
            self.processor.save_pretrained(folder)

    def inputs(self, text, images):
        """As the family's processor gives them. Those that need torchvision are imitated."""
        if hasattr(self, "processor"):
            options = {"add_special_tokens": False, "return_tensors": "pt"}
            return dict(self.processor(images=[images], text=[text], **options))

        options = {"patch_size": 4} if self.name == "mistral3" else {}
        inputs = dict(self.of_images(images, return_tensors="pt", **options))
        token = self.tokenizer.image_token
        if self.name == "mistral3":
            sizes = (map(int, size) for size in inputs["image_sizes"])
            own = [
                "[IMG_BREAK]".join([token * (w // 4)] * (h // 4)) + "[IMG_END]" for h, w in sizes
            ]
        elif self.name == "gemma4":
            own = [f"<boi>{token * int(n)}<eoi>" for n in inputs.pop("num_soft_tokens_per_image")]
        else:
            own = [token * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
        first, *others = text.split(token)
        text = first + "".join(map(str.__add__, own, others))
        inputs["input_ids"] = torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)])
        if self.name != "mistral3":
            inputs["mm_token_type_ids"] = (
                inputs["input_ids"] == self.tokenizer.image_token_id
            ).long()
        return inputs

    @torch.no_grad()
    def logprob(self, parts, reply, images):
        """Of a reply to a user's message, in one pass of transformers. An image's part is None."""
        content = "".join(self.place if part is None else part for part in parts)
        prompt = f"<s>user: {content}</s>\nassistant:\n"
        start = self.inputs(prompt, images)["input_ids"].shape[1]
        inputs = self.inputs(prompt + reply, images)
        rows = self.model(**inputs).logits[0, start - 1 : -1].double().log_softmax(-1)
        return rows.gather(1, inputs["input_ids"][0, start:, None]).sum().item()
