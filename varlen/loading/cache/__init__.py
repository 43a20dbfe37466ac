"""What measuring keeps on disk: lengths, and the tokens of texts and chats. Nothing in them is ever unpickled."""
