"""The Transformer. It sees position methods only through `posemb.Position`."""
