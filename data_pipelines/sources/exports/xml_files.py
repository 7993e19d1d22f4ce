"""Reads users' XML files."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from data_pipelines.errors import InputError, first_words
from data_pipelines.sources.text_files import read_text

MAX_XML_BYTES = 256 << 20


def read_xml(path: Path, encoding: str | None) -> Element:
    """The root element. Without `encoding`, the file's own declaration says how it is encoded."""
    if path.stat().st_size > MAX_XML_BYTES:
        raise InputError(f"{path} is over the limit for XML, {MAX_XML_BYTES >> 20} MiB. Export it as COCO.")
    try:
        root: Element = fromstring(read_text(path, encoding).lstrip() if encoding else path.read_bytes().lstrip())
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not read. Delete its DOCTYPE.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not valid XML: {first_words(error)}. If it is not UTF-8, name its encoding: "
            "vlp pack --encoding cp1252"
        ) from error
    return root


def text_in(element: Element, path: str) -> str:
    """Empty if there is no such child."""
    return (element.findtext(path) or "").strip()
