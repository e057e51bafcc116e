"""Reads the keyboard so that Esc is answered as fast as any other key."""

import codecs
import os
import select

from textual._xterm_parser import XTermParser
from textual.constants import ESCAPE_DELAY
from textual.drivers.linux_driver import LinuxDriver

_IDLE_SECONDS = 0.1


class PromptDriver(LinuxDriver):
    def run_input_thread(self) -> None:
        """Textual's own loop notices that an Esc stood alone only at its next tenth of a second."""
        parser, decoder, wait = XTermParser(), codecs.getincrementaldecoder("utf-8")("replace"), _IDLE_SECONDS
        while not self.exit_event.is_set():
            typed = os.read(self.fileno, 4096) if select.select([self.fileno], [], [], wait)[0] else b""
            text = decoder.decode(typed)
            for message in (*(parser.feed(text) if text else ()), *parser.tick()):
                self.process_message(message)
            wait = ESCAPE_DELAY if typed else _IDLE_SECONDS
