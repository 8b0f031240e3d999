"""A learning-rate schedule with linear warmup and cosine decay, fitted to a time limit."""

import math
from dataclasses import dataclass


@dataclass
class LrSchedule:
    """`progress` is the maximum of step and time progress, so a deadline shortens the decay."""

    total_steps: int
    step: int = 0
    progress: float = 0  # from 0 to 1

    def record_step(self, *, duration_s: float, remaining_s: float) -> None:
        """Advance by one step that took `duration_s`, with `remaining_s` until the deadline."""
        self.step += 1
        time_progress = 1.0
        if remaining_s > duration_s:  # another step can finish before the deadline
            increment = (1 - self.progress) * duration_s / (duration_s + remaining_s)
            time_progress = self.progress + increment
        self.progress = max(time_progress, self.step / self.total_steps)

    def get_lr_factor(self, *, warmup_fraction: float, final_factor: float) -> float:
        """Return the next step's learning rate as a fraction of the peak rate."""
        progress = max(self.progress, (self.step + 0.5) / self.total_steps)
        if progress < warmup_fraction:
            return progress / warmup_fraction
        cosine = math.cos(math.pi * (progress - warmup_fraction) / (1 - warmup_fraction))
        return final_factor + (1 - final_factor) * (1 + cosine) / 2
