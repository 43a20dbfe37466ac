"""Chats: messages as people store them, through a model's own template, with the assistant's tokens marked."""

from varlen.features.chat.formats import ChatFormat, EncodedChat, open_chat
from varlen.features.chat.messages import Conversation, Message, read_messages, read_options, read_tools

__all__ = [
    "ChatFormat",
    "Conversation",
    "EncodedChat",
    "Message",
    "open_chat",
    "read_messages",
    "read_options",
    "read_tools",
]
