"""From a job to a program: trace, run the passes, verify, lower, plan, build."""
