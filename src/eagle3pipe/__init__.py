"""Train EAGLE-3 draft models for speculative decoding."""

from eagle3pipe.system.cores import spin_briefly

spin_briefly()  # here, since every process of ours passes this before it imports torch
