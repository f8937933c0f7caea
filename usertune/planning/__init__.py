"""`usertune plan`: turns a dataset, an ε and a compute budget into a config that is ready to train.

It learns a few *facts* about the data, such as the number of users and the typical norm of their gradients. From them
it sizes a run with example-level sampling (ELS) and one with user-level sampling (ULS), and recommends the one whose
updates have less noise. Looking at private data costs privacy too, so the config carries that cost on to the run.
"""
