"""Kimi K2: DeepSeek-V3 under another name, which only the release's own code knows."""

import dataclasses

from jaxmoe.models.hf.families import deepseek_v3

FAMILY = dataclasses.replace(deepseek_v3.FAMILY, model_type="kimi_k2", exported_as="deepseek_v3")
