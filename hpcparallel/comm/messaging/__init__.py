"""Values that two ranks pass without the rest of the group: messages, remote calls and channels.

wire.py turns a value into bytes, and mailbox.py sends and receives it, with matching.py, payloads.py and
destinations.py. rpc.py and channel.py build on the mailbox, with the tags of tags.py.
"""
