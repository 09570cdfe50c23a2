"""Installing killcord under a service manager: plan.py decides what runs, and each manager writes and loads it."""
