"""A classifier whose loss turns NaN in fp16 once it is sure of itself. Try `fplint run` on it."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024)

for step in range(400):
    x = torch.randn(128, 8)
    y = (x.sum(1, keepdim=True) > 0).float()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(x)
    # binary_cross_entropy_with_logits would be safe.
    p = logits.sigmoid()
    loss = -(y * p.log() + (1 - y) * (1 - p).log()).mean()
    if step % 100 == 0:
        print(step, loss.item())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
