"""`matrix --junit` writes well-formed XML, whatever a test prints and is called."""

import os
import random
import xml.etree.ElementTree as xml

from commands import CommandTest

REPLACEMENT = "\ufffd"


class Junit(CommandTest):
    def case_for(self, output, name=b"test"):
        (self.directory / "output").write_bytes(output)
        program = self.directory / os.fsdecode(name)
        program.write_text("#!/bin/sh\ncat output; exit 1\n")
        program.chmod(0o700)
        self.softhca("matrix", "--adapter", "default", "--junit", "j.xml", "--", program, status=1)
        return xml.parse(self.directory / "j.xml").find(".//testcase")

    def test_what_xml_cannot_hold_is_replaced_and_the_rest_is_kept(self):
        kept = "]]> <a b='&amp;\"> \t\n \x7f\x85\ud7ff\ue000\ufffd\U00010000\U0010ffff"
        text = self.case_for(f"\ufffe\uffff\0\x1b{kept}".encode()).find("system-out").text
        self.assertEqual(text, f"{REPLACEMENT * 2}??{kept}")

    def test_bytes_that_are_not_utf8(self):
        surrogate, overlong, too_high, cut_off = b"\xed\xa0\x80", b"\xc0\xbc", b"\xf4\x90\x80\x80", b"\xef\xbf"
        text = self.case_for(b" ".join([surrogate, overlong, too_high, cut_off])).find("system-out").text
        self.assertEqual([set(word) for word in text.split(" ")], [{REPLACEMENT}] * 4)

    def test_long_output_that_is_cut_within_a_character(self):
        self.assertEqual(self.case_for("\u20ac".encode() * 30_000).find("system-out").text[:2], REPLACEMENT + "\u20ac")
        self.case_for(bytes(random.Random(1).choices(b"\0\x0c<&]>a\x80\xa0\xbe\xbf\xc2\xed\xef\xf0\xf4\xff", k=70_000)))

    def test_an_odd_name(self):
        name = self.case_for(b"", b'"<&\x01\xff' + "\uffff".encode()).get("classname")
        self.assertTrue(name.endswith(f'/"<&?{REPLACEMENT * 2}'), name)
