"""Logs which flows a worker serves and which files are broken. The catalog itself reads them when they are used."""

import asyncio
import logging
from collections import Counter
from pathlib import Path

from chainstay.engine.catalog import Catalog
from chainstay.errors import ChainstayError

log = logging.getLogger(__name__)
_SECONDS = 2.0


class FlowLog:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._files: dict[Path, tuple[object, str]] = {}
        self._trouble = ""

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS)
            await asyncio.to_thread(self.report)

    def report(self) -> None:
        """Logs what has changed since the last time. It reads files."""
        trouble = ""
        try:
            self._report_flows()
            self._catalog.connections()
        except (ChainstayError, OSError) as error:
            trouble = str(error)
        if trouble and trouble != self._trouble:
            log.error("%s", trouble)
        self._trouble = trouble

    def _report_flows(self) -> None:
        before, self._files = self._files, {}
        scanned = self._catalog.scan()
        uses = Counter(loaded.good.name for loaded in scanned.values() if loaded.good)
        for path, loaded in scanned.items():
            try:
                name = self._catalog.at(path).name
                if uses[name] > 1:
                    self._catalog.named(name)  # Raises, naming the files.
                level, message = logging.INFO, f"Serving {name} from {path.name}."
            except ChainstayError as error:
                level, message = logging.ERROR, f"Not serving {path.name}:\n{error.message}"
            self._files[path] = (loaded.signature, message)
            if before.pop(path, None) != self._files[path]:
                log.log(level, "%s", message)
        for path in before:
            log.info("%s is gone.", path.name)
