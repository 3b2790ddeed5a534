"""What a network is, apart from running it. Start at graph.py.

nodes.py and descriptor.py are its parts, and topology.py checks that they fit. computable.py and context.py find which
frames can be computed. building.py reads configs, model_file.py reads and writes models, and edits/ changes them.
"""
