"""Words to boxes. Is handed its encoders and knows no trainer. Internal to vlp."""

__all__: list[str] = []
