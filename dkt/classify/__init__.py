"""Large-scale classification and knowledge transfer (Rohrbach, Stark and Schiele)."""
