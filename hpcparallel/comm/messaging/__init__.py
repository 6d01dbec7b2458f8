"""Values between ranks at times of their own: messages, remote calls and channels."""
