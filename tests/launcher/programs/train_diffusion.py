"""Trains a small UNet as diffusers' example scripts do. It knows nothing of opforge."""

import argparse
import json

import bitsandbytes as bnb
import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
unet, noising = UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks), DDPMScheduler()
optimizer = bnb.optim.AdamW8bit(unet.parameters(), lr=1e-3, betas=(0.9, 0.999), weight_decay=1e-2, eps=1e-8)
schedule = get_scheduler("cosine", optimizer, num_warmup_steps=1, num_training_steps=8)
unet, optimizer, schedule = accelerator.prepare(unet, optimizer, schedule)
if args.resume:
    accelerator.load_state(args.checkpoint)

losses = []
for step in range(4 if args.resume else 0, 8):
    torch.manual_seed(step)
    images, noise, times = torch.rand(4, 3, 8, 8), torch.randn(4, 3, 8, 8), torch.randint(1000, (4,))
    loss = torch.nn.functional.mse_loss(unet(noising.add_noise(images, noise, times), times).sample, noise)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    if step == 3:
        accelerator.save_state(args.checkpoint)
print(json.dumps({"losses": losses, "backends": sorted(getattr(optimizer.optimizer, "backends", []))}))
