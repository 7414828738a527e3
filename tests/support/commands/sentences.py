"""Embeds sentences of several lengths."""

import torch
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cuda")
model[0].auto_model.forward = torch.compile(model[0].auto_model.forward)
print(model.encode(["One sentence.", "And another, somewhat longer one.", "A third"], batch_size=2).shape)
