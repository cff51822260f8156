"""The trainer, and what surrounds it: start-up, optimisers, schedule, run folder and logs."""
