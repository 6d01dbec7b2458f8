"""The exchange: every move of data between ranks is a `PreparedMove`, which runs over the transports."""
