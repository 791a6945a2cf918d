"""`opforge run` puts this folder on PYTHONPATH, since trainers such as TRL's start further Python processes."""
