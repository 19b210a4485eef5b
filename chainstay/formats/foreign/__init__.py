"""Other products' files. Each reader translates its document into a native one, which is then checked as any other."""
