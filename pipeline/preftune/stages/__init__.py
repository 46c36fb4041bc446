"""One file a stage. A stage is handed its inputs and does its work: it knows no run and no other stage."""
